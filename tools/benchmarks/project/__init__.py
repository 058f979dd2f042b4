"""The Django project that every contender runs. It imports only the contender it is given."""
