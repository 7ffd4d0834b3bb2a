"""Ordinary MLPs as factored quadratic forms, fitted on their inputs."""
