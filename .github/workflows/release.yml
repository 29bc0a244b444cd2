# Builds, tests and attests the packages of a tag such as v1.2.3.
#
# They are built once. The later jobs fetch that upload by its id, which no other upload can take,
# so what is attested is what was tested. Only the last job can sign, and it runs none of this
# repository's programs. Each action is pinned to the commit of the release named beside it.
name: Release

on:
  push:
    tags: ["v*"]

permissions: {}

env:
  MICROMAMBA_VERSION: 2.9.0-0

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
    outputs:
      version: ${{ steps.tag.outputs.version }}
      packages: ${{ steps.upload.outputs.artifact-id }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Check that the tag names this version
        id: tag
        run: |
          version=$(python3 -B -c 'import nomad_gpu; print(nomad_gpu.__version__)')
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but nomad_gpu/__init__.py has $version." \
              "Push the tag v$version, or change the version."
            exit 1
          fi
          echo "version=$version" >>"$GITHUB_OUTPUT"
      - uses: mamba-org/setup-micromamba@d7c9bd84e824b79d2af72a2d4196c7f4300d3476 # v3.0.0
        with:
          micromamba-version: ${{ env.MICROMAMBA_VERSION }}
          init-shell: none
      - name: Build the packages
        run: scripts/package
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        id: upload
        with:
          name: packages
          path: dist/
          if-no-files-found: error
          compression-level: 0 # they are compressed already

  test:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0 # a test upgrades from the first release, which it takes from the history
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@d7c9bd84e824b79d2af72a2d4196c7f4300d3476 # v3.0.0
        with:
          micromamba-version: ${{ env.MICROMAMBA_VERSION }}
          init-shell: none
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          artifact-ids: ${{ needs.build.outputs.packages }}
          path: dist
      - name: Install what the tests need
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends \
            ansible-core debian-archive-keyring debootstrap python3-venv qemu-user-static
      - name: Test the packages
        run: sudo env "PATH=$PATH" scripts/test -m package --packages=dist

  attest:
    needs: [build, test]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      attestations: write
      id-token: write # for the signing certificate
    env:
      FILES: dist/nomad-gpu-${{ needs.build.outputs.version }}-linux
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          artifact-ids: ${{ needs.build.outputs.packages }}
          path: dist
      - name: Check the files against their checksums
        working-directory: dist
        run: sha256sum --check --strict SHA256SUMS
      - name: Attest where every file was built
        uses: actions/attest@1e69f48acb82d1966a394da916b4c1698aa569d6 # v4.2.2
        with:
          subject-path: dist/*
      - name: Attest the SBOM of the x86_64 packages
        uses: actions/attest@1e69f48acb82d1966a394da916b4c1698aa569d6 # v4.2.2
        with:
          sbom-path: ${{ env.FILES }}-x86_64.spdx.json
          subject-path: |
            ${{ env.FILES }}-x86_64.deb
            ${{ env.FILES }}-x86_64.rpm
            ${{ env.FILES }}-x86_64.tar.gz
      - name: Attest the SBOM of the aarch64 packages
        uses: actions/attest@1e69f48acb82d1966a394da916b4c1698aa569d6 # v4.2.2
        with:
          sbom-path: ${{ env.FILES }}-aarch64.spdx.json
          subject-path: |
            ${{ env.FILES }}-aarch64.deb
            ${{ env.FILES }}-aarch64.rpm
            ${{ env.FILES }}-aarch64.tar.gz
