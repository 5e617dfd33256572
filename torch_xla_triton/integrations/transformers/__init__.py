"""Hugging Face transformers: attention and text generation."""
