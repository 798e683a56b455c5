"""Tables and findings. Reports never print, touch a widget or change the model."""
