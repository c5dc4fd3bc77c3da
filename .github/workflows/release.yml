name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    uses: ./.github/workflows/ci.yml

  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          # An older Ubuntu links an older glibc, so the binary runs on more systems.
          - { os: ubuntu-22.04, platform: linux-x86_64, binary: hone }
          - { os: macos-15, platform: macos-arm64, binary: hone }
          - { os: windows-2022, platform: windows-x86_64, binary: hone.exe }
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: cargo test --release --locked
      - run: cargo build --release --locked
      - run: tar czf hone-${{ matrix.platform }}.tar.gz README.md LICENSE-* docs -C target/release ${{ matrix.binary }}
      - uses: actions/upload-artifact@v4
        with:
          name: hone-${{ matrix.platform }}
          path: hone-*.tar.gz

  publish:
    if: startsWith(github.ref, 'refs/tags/')
    needs: [check, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" hone-*.tar.gz --repo "$GITHUB_REPOSITORY" --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
