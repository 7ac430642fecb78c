# A profsuite config. Only `workload` is required.

device: auto  # cpu, cuda or cuda:1
dtype: float32  # bfloat16, float16 or float64
# mixed_precision: autocast  # or master_weights
top_k: 5  # ops shown for each optimizer

measure:
  cache: warm  # cold flushes the caches before each timed step
  timeout_s: 300  # a step that takes longer is stopped

race: {baseline: adamw, steps: 300, seeds: 3}  # for `profsuite race`, which needs the transformer or a target

workload:  # exactly one source
  shapes: [[512, 256], {shape: [64, 64], count: 20}, [256]]
  # model: transformer  # or mlp, convnet; sized by `options`
  # text: corpus.txt  # what the transformer learns in a race
  # target: mypkg.build  # a function that returns a module, or (module, loss function[, validation loss function])
  # huggingface: openai-community/gpt2  # fetches the architecture, not the weights
  # batch: 4  # with `sequence`, for huggingface; it also takes `checkpointing` and `lora`
  # checkpoint: model.safetensors

defaults:  # options for every built-in that takes them
  precondition_frequency: 10
  max_preconditioner_dim: 256

optimizers:
  - adamw
  - soap  # on the hidden matrices, with AdamW on the rest; so are muon and shampoo
  - sgd  # on every tensor; so are adagrad and root_inverse_shampoo, among others
  # Any optimizer, by its import path. A target runs code, so read a config before you run it.
  - name: mine
    target: torch.optim.RMSprop
    options: {lr: 1e-3}
    parameters: hidden  # or patterns over names; leave it out to take every tensor
    rest: adamw
