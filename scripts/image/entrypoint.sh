#!/usr/bin/env bash
# The words are mlaserve's, unless the first one names a program, such as bash. `exec` lets signals reach either.
case "${1:-}" in
serve | chat | bench | plan | compile | tune | verify | -* | "") ;;
*) if [[ ! -d $1 ]] && type -P -- "$1" >/dev/null; then exec "$@"; fi ;;
esac
exec mlaserve "$@"
