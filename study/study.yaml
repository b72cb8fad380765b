# What scripts/study.py runs. Lower-level keys are jaxdraft's settings. docs/results.md has the results.
target: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  generation: {max_new_tokens: 128, generation_slots: 256}
  large_samples: 1000  # the first of the demo prompts
  pilot_samples: 240  # the ones after those
  validation: validation.jsonl
  draft_vocab_size: 4096

# Every run starts from these, so that a change of jaxdraft's defaults does not change the study.
base:
  total_seq_len: 512
  train_data_ratio: 1
  init: guided
  loss_fn: kl_div
  seed: 42

# Each setting in turn is doubled or halved from here, until both neighbours are worse.
optimizers:
  muon: {lr: 3.0e-3}
  adamw: {lr: 2.0e-3}
  scion: {scion_matrix_radius: 4, lr: 0.024}

# One change at a time, from tuned Muon.
choices:
  ce: {loss_fn: ce}
  trained lm_head: {train_lm_head: true}

# From tuned Scion, with its step size in proportion to the batch, as under the rule.
batches:
  - {total_seq_len: 256, rows_per_step: 1}
  - {total_seq_len: 1024, rows_per_step: 1}
  - {total_seq_len: 1024, rows_per_step: 2}
  - {total_seq_len: 1024, rows_per_step: 4}

# The best batch again, with other weights and another order of the data. These runs estimate the constants.
seeds: [1, 2]
estimates_a_run: 4

narrow_head: {intermediate_size: 384, num_attention_heads: 3, num_key_value_heads: 1}

# From tuned Muon, with each of the seeds. Every other run is exact.
shortcuts:
  exact: {}
  keep 0.7: {ttt_keep: 0.7}
  fp8: {matmul_dtype: fp8}
  seven steps: &seven {ttt_steps: 7, num_draft_tokens: 7}
  seven steps, keep 0.7: {<<: *seven, ttt_keep: 0.7}
