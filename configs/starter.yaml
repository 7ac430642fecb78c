# A profsuite config. Only `workload` is required.

device: auto  # cpu, cuda or cuda:1
dtype: float32  # bfloat16, float16 or float64
top_k: 5  # ops shown for each optimizer

measure:
  cache: warm  # cold flushes the caches before each timed step
  timeout_s: 300  # a step that takes longer is stopped

workload:  # exactly one source
  shapes: [[512, 256], {shape: [64, 64], count: 20}]
  # model: transformer  # or mlp, convnet; sized by `options`
  # target: mypkg.build  # a function that returns a module, or (module, function returning a loss)
  # huggingface: openai-community/gpt2  # fetches the architecture, not the weights
  # checkpoint: model.safetensors

defaults:  # options for every built-in that takes them
  precondition_frequency: 10
  max_preconditioner_dim: 256

optimizers:
  - sgd  # also: adagrad, eigendecomposed_shampoo, eigenvalue_corrected_shampoo
  - root_inverse_shampoo
  - {name: soap, preconditioner: eigenvalue_corrected_shampoo, options: {method: qr}}
  # Any optimizer, by its import path. A target runs code, so read a config before you run it.
  - {name: adamw, target: torch.optim.AdamW, options: {lr: 1e-3}}
