"""The plain dataclasses that the API returns and the reports show."""
