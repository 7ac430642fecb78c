# What people train with: Muon, Shampoo or SOAP on the hidden matrices and AdamW on the rest, against AdamW alone.
#   profsuite analyze --config training.yaml

workload:
  model: transformer  # narrow, since Muon multiplies in bfloat16, which many CPUs do slowly
  options: {width: 64, layers: 2, heads: 4, vocab: 512, context: 32, batch: 32}

defaults:  # for shampoo and soap
  precondition_frequency: 10
  max_preconditioner_dim: 256

optimizers:
  - adamw
  - muon
  - shampoo  # root-inverse, with an Adam graft
  - soap  # eigenvalue-corrected, with QR
