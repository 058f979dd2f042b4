"""What the templates of the admin pages load."""
