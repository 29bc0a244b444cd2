"""The web page of `nomad-gpu ui`. It only reads, and draws the reports that `--json` prints."""
