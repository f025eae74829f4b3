# Continues a trained encoder on your own text, and reports the held-out loss before and after.
#
#   mlm-recipe train adapt --train_files TEXT --max_seconds 600
#   mlm-recipe train adapt --train_files TEXT --model_name_or_path FacebookAI/xlm-roberta-base --num_train_epochs 3
#
# Add --general_files OTHER_TEXT to see what it forgets, and --mined_words 200 to give the domain's
# commonest words their own tokens. Naming a model is what brings the gentle defaults: AdamW at a low
# rate, and 15% targets. With no budget a run lasts ten minutes, or 5 epochs if those take less.

model_name_or_path: distilbert/distilbert-base-uncased
