"""Whatever tries candidates and keeps one: refinement, budgets and sensitivity."""
