# Are Muon, Shampoo and SOAP worth what they cost? Each is tuned, and raced to the loss that a tuned AdamW reaches.
#   profsuite race --config race.yaml

race:
  baseline: adamw
  steps: 300  # the target is the baseline's validation loss after so many
  seeds: 3  # fresh ones, after tuning; they give the intervals

workload:
  model: transformer  # it learns the prose that ships with Python, a byte at a time
  # text: corpus.txt  # or any file of yours
  options: {width: 64, layers: 2, heads: 4, vocab: 128, context: 32, batch: 32}  # vocab grows if the text needs it

measure:
  threads: 1  # for each trial, and for timing

defaults:  # for shampoo and soap
  precondition_frequency: 10
  max_preconditioner_dim: 256

optimizers:  # the race finds their learning rates; all else is as written here
  - {name: adamw, options: {betas: [0.9, 0.95]}}
  - {name: muon, rest: {options: {betas: [0.9, 0.95]}}}
  - {name: shampoo, rest: {options: {betas: [0.9, 0.95]}}}
  - {name: soap, rest: {options: {betas: [0.9, 0.95]}}}
