# One large parameter, whose factors are not split. It runs on the CPU where there is no GPU, but slowly.

device: auto

workload:
  shapes: [[2048, 2048]]

defaults:
  precondition_frequency: 40
  max_preconditioner_dim: 2048
