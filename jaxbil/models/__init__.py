"""Flax modules. A model neither trains nor loads itself."""
