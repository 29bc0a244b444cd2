"""The checks of `nomad-gpu doctor`."""
