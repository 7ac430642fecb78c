"""What an optimizer is given to work on: parameters, and gradients for every step."""
