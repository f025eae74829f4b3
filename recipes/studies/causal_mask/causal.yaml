# Next-token training of a BERT that sees only the tokens before.
#
#   make study-causal-mask

objective: clm
model_type: bert
model_config: {num_hidden_layers: 2, hidden_size: 128, is_decoder: true}
softmax_candidates: 512
global_batch_size: 16
max_tokens: 8e6
