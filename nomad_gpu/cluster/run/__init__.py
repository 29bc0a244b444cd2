"""The rules of `nomad-gpu run`: what to ask Nomad for, and the job that asks for it."""
