# Many small tensors, where Python and dispatch can cost more than the arithmetic. Compare with:
#   profsuite analyze --config many-small.yaml --set defaults.batch_blocks=false

workload:
  shapes: [{shape: [64, 64], count: 200}]

defaults:
  precondition_frequency: 10
  max_preconditioner_dim: 512
