"""Training. Start reading at loop.py; step.py is the compiled step."""
