device: cpu
measure: {rounds: 3}
workload: {shapes: [{shape: [16, 16], count: 12}]}
defaults: {precondition_frequency: 4, max_preconditioner_dim: 16}
optimizers:
  - {name: soap, preconditioner: eigenvalue_corrected_shampoo, options: {method: qr, batch_blocks: false}}
  - {name: adamw, target: torch.optim.AdamW}
