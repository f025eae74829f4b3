"""What a model learns to do. Reading a recipe or a finished run loads these modules and must stay quick, so
they import torch, and `models/`, only inside the methods that compute."""
