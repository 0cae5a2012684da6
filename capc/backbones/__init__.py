"""Public pretrained networks that each party runs on its own texts or images."""
