"""Recurrent networks on GPUs."""
