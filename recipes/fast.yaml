# The best model we know how to make in a given time, or from a given number of tokens.
#
#   mlm-recipe train fast --train_files TEXT --max_seconds 300
#   mlm-recipe train fast --train_files TEXT --max_tokens 1e9
#
# It is the defaults: ModernBERT with a lossless tokenizer, 30% targets, copies, contrast and endings, Muon,
# counted embeddings that share their spelling, and heads that start by looking at their neighbours or at
# equal tokens. The shape, the batch and the learning rates are chosen from the budget, the corpus and, for a
# time budget, a probe of the hardware. Set any key to pin it.
# With no budget a run lasts ten minutes, or 40 epochs if those take less.
