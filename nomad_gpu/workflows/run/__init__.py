"""The work of `nomad-gpu run`: to submit a job, and to stay with it until it ends."""
