"""Single samples, cut down to what a screen can show. They are the user's data, so nothing here is ever saved."""
