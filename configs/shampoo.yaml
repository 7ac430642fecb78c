# The five built-in preconditioners on a small transformer.
#   profsuite analyze --config shampoo.yaml

device: auto  # cpu, cuda or cuda:1
dtype: float32
seed: 0
top_k: 5  # ops shown for each optimizer

workload:
  model: transformer  # gradients come from a real forward and backward pass
  options: {width: 128, layers: 2, heads: 4, vocab: 512, context: 32, batch: 8}

# Options for every built-in that takes them.
defaults:
  lr: 0.001
  betas: [0.9, 0.999]  # for the gradient's average, and for the factors
  epsilon: 1e-8
  precondition_frequency: 10  # steps between refreshes
  max_preconditioner_dim: 256  # longer axes are cut into blocks
  batch_blocks: true  # false loops over the blocks, as most implementations do

optimizers:
  - sgd
  - adagrad
  - root_inverse_shampoo  # stores each factor's inverse root
  - eigendecomposed_shampoo  # stores eigenpairs, and rebuilds the roots at every step
  - eigenvalue_corrected_shampoo  # Adam in the factors' eigenbasis; method: qr makes it SOAP
