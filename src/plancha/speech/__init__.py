"""From text to sound, with Piper's voices."""
