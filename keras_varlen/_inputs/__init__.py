"""What a model's inputs are, and how a padded batch reaches them."""
