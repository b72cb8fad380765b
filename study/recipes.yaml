# What scripts/recipes.py runs. Lower-level keys are jaxdraft's settings. docs/results.md has the results.
target: HuggingFaceTB/SmolLM2-135M-Instruct
samples: 256
replies: {max_new_tokens: 96, temperature: 0}
store: {target_layer_ids: [2, 8, 15, 21, 27, 29, 30]}

# The data, the batch and the drafter's size are the same for all, and small enough for a CPU.
base:
  target_layer_ids: [2, 15, 27]
  total_seq_len: 1024
  rows_per_step: 1
  intermediate_size: 384
  num_attention_heads: 6
  draft_vocab_size: 4096

recipes:
  default: {}
  # speculators 0.9's defaults. Its loss and optimizer are ours, and its window is longer than any sample.
  speculators-4-epochs: &speculators
    epochs: 4
    init: uniform
    lr: 1.0e-3
    muon_weight_decay: 0.1
    ttt_keep: 1
    norm_before_fc: true
    norm_before_residual: true
  speculators: {<<: *speculators, epochs: 20}

  # One layer, and three draft tokens, as for EAGLE-3.
  dflash: &block
    speculator_type: dflash
    num_layers: 1
    block_size: 4
    max_anchors: 1024
    loss_fn: kl_div
    dflash_decay_gamma: 2
  dflash2: {<<: *block, speculator_type: dflash2}
  dspark: {<<: *block, speculator_type: dspark, block_size: 3}
