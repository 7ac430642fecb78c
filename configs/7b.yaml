# A transformer of about 7 billion parameters, for `estimate`, which never allocates it.
#   profsuite estimate --config 7b.yaml --ranks 64

workload:
  model: transformer
  options: {width: 4096, layers: 34, heads: 32, vocab: 32000, context: 4096, batch: 1}

defaults:
  precondition_frequency: 50
  max_preconditioner_dim: 1024
