# Builds archives and their checksums in dist/, and publishes nothing. See docs/contributing.md.
version: 2
project_name: lathe

before:
  hooks: [scripts/notices]

builds:
  - main: ./cmd/lathe
    env: [CGO_ENABLED=0]
    targets: [linux_amd64, linux_arm64, darwin_amd64, darwin_arm64, windows_amd64]
    flags: [-trimpath]
    ldflags: ["-s -w -X main.release=v{{ .Version }}"]
    mod_timestamp: "{{ .CommitTimestamp }}"

archives:
  - wrap_in_directory: true
    files: [LICENSE, README.md, CHANGELOG.md, docs, deploy, {src: .tools/NOTICES.txt, strip_parent: true}]
    format_overrides:
      - goos: windows
        formats: [zip]

checksum:
  name_template: checksums.txt

changelog:
  disable: true

release:
  disable: true
