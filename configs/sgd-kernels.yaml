# The same update in torch's three implementations, with the caches flushed before each step.

measure:
  cache: cold

workload:
  shapes: [{shape: [512, 512], count: 4}]

optimizers:
  - name: single_tensor
    target: torch.optim.SGD
    options: {lr: 0.01, momentum: 0.9, nesterov: true, foreach: false}
  - name: foreach
    target: torch.optim.SGD
    options: {lr: 0.01, momentum: 0.9, nesterov: true, foreach: true}
  - name: fused
    target: torch.optim.SGD
    options: {lr: 0.01, momentum: 0.9, nesterov: true, fused: true}
