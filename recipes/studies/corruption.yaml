# Varies mask_replace_prob: 0.8 is the 80/10/10 split, and 1 is the mask token alone.
#
#   make study-corruption

recipe_version: 1
model_config: {num_hidden_layers: 2, hidden_size: 128}
softmax_candidates: 512
global_batch_size: 16
max_tokens: 4.5e6
eval_steps: 0.25
