# GPT-2 (124M parameters). It needs the transformers package, and fetches the architecture but no weights.
#   profsuite estimate --config gpt2.yaml --vary defaults.max_preconditioner_dim=256,768

workload:
  huggingface: openai-community/gpt2

defaults:
  precondition_frequency: 50
  max_preconditioner_dim: 768
