"""The budgets that need no GPU. `python -m tests.budgets` prints them."""
