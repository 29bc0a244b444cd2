# What the deb and the rpm hold. archives.py sets the variables.
name: nomad-gpu
version: ${VERSION}
release: ${RELEASE}
arch: ${ARCH}
section: admin
priority: optional
maintainer: The nomad-gpu maintainers
license: See /opt/nomad-gpu/share/licenses for the bundled software
description: |
  Nomad device plugin for NVIDIA GPUs and MIG instances
  It brings its own Python, and changes nothing in Nomad's config.
  Run `nomad-gpu install` to add it to a Nomad client.

contents:
  - { type: tree, src: "${BUNDLE}", dst: /opt/nomad-gpu, expand: true }
  - { type: symlink, src: /opt/nomad-gpu/bin/nomad-gpu, dst: /usr/bin/nomad-gpu }
  - type: symlink
    src: /opt/nomad-gpu/share/completions/nomad-gpu.bash
    dst: /usr/share/bash-completion/completions/nomad-gpu
  - type: symlink
    src: /opt/nomad-gpu/share/completions/nomad-gpu.fish
    dst: /usr/share/fish/vendor_completions.d/nomad-gpu.fish
  - type: symlink
    src: /opt/nomad-gpu/share/completions/nomad-gpu.zsh
    dst: /usr/share/zsh/vendor-completions/_nomad-gpu
    packager: deb
  - type: symlink
    src: /opt/nomad-gpu/share/completions/nomad-gpu.zsh
    dst: /usr/share/zsh/site-functions/_nomad-gpu
    packager: rpm
  - type: symlink
    src: /opt/nomad-gpu/share/licenses/README
    dst: /usr/share/doc/nomad-gpu/copyright
    packager: deb

scripts:
  postinstall: files/after-install
  preremove: files/before-remove

overrides:
  deb:
    depends: ["libc6 (>= 2.28)"]
  rpm:
    depends: ["glibc >= 2.28"]
