# How syft reads a bundle. With this file named, it reads none of the builder's own.
check-for-app-update: false
cache:
  ttl: 0 # nothing is looked up, so there is nothing to keep

# The records of what is installed. syft's other catalogers would add files without checksums.
default-catalogers:
  - conda-meta-cataloger
  - python-installed-package-cataloger
  - file-digest-cataloger
select-catalogers:
  - -file-content-cataloger
  - -file-executable-cataloger
  - -file-metadata-cataloger

format:
  pretty: true
