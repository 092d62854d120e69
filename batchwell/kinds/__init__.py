"""Ready-made predictors. They import torch, so only predictor processes import them."""
