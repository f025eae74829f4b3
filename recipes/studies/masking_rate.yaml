# Varies mlm_probability over 0.15, 0.3 and 0.4.
#
#   make study-masking-rate

recipe_version: 1
model_config: {num_hidden_layers: 2, hidden_size: 128}
softmax_candidates: 512
global_batch_size: 16
max_tokens: 3e6
eval_steps: 0.25
