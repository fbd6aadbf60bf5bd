"""Networks that guess a model's next tokens, and work in that model's own pages."""
