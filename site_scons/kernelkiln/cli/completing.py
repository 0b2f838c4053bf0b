"""Tab completion. Each shell's script asks `kernelkiln complete`, and offers file names where that has no answer."""

from collections.abc import Sequence

from kernelkiln.base.errors import KilnError
from kernelkiln.cli.call import Call
from kernelkiln.cli.commands import PUBLIC_COMMANDS, SHELLS
from kernelkiln.settings import VARIABLES

_SCRIPTS = {
    # bash splits words at `=`, and replaces only the part behind it.
    "bash": r"""_kernelkiln() {
  local line=${COMP_LINE:0:COMP_POINT} words index
  for ((index = 1; index < COMP_CWORD; index++)); do
    if [[ ${COMP_WORDS[index]} == -- ]] && declare -F _command_offset >/dev/null; then
      _command_offset $((index + 1))
      return
    fi
  done
  read -ra words <<<"$line"
  [[ $line == *[[:space:]] ]] && words+=("")
  mapfile -t COMPREPLY < <(kernelkiln complete -- "${words[@]:1}" 2>/dev/null)
  [[ ${words[-1]} == *=* && $COMP_WORDBREAKS == *=* ]] && COMPREPLY=("${COMPREPLY[@]#*=}")
  [[ ${COMPREPLY[0]-} == *= ]] && compopt -o nospace 2>/dev/null
  return 0
}
complete -o default -F _kernelkiln kernelkiln""",
    "zsh": r"""_kernelkiln() {
  local separator=${words[(i)--]}
  if (( separator < CURRENT )); then
    shift $separator words
    (( CURRENT -= separator ))
    _normal
    return
  fi
  local -a found=(${(f)"$(kernelkiln complete -- "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  if (( $#found )); then
    compadd -S '' -- ${(M)found:#*=}
    compadd -- ${found:#*=}
  else
    compset -P '*='
    _files
  fi
}
compdef _kernelkiln kernelkiln""",
    "fish": r"""function __kernelkiln_complete
    set -l words (commandline -opc) "$(commandline -ct)"
    if set -l separator (contains -i -- -- $words[1..-2])
        set -l rest (string escape -- $words[(math $separator + 1)..-1])
        complete -C "$(string join ' ' -- $rest | string replace -r "''\$" '')"
    else
        kernelkiln complete -- $words[2..-1] 2>/dev/null | string match -r '.+'
        or __fish_complete_path $words[-1]
    end
end
complete -c kernelkiln -f -a '(__kernelkiln_complete)'""",
}


def candidates(words: Sequence[str]) -> list[str]:
    """For the last of the words that follow `kernelkiln`."""
    *before, last = words or [""]
    if not before:
        found = [*PUBLIC_COMMANDS, "--help", "--version"]
    elif before == ["help"]:
        found = list(PUBLIC_COMMANDS)
    elif (command := PUBLIC_COMMANDS.get(before[0])) is None or "--" in before:
        found = []
    elif "=" in last:
        name = last.partition("=")[0]
        values = VARIABLES[name]["examples"] if name in command.variables and name in VARIABLES else ()
        found = [f"{name}={value}" for value in values if (before[0], name, value) != ("run", "profile", "debug")]
    elif last.startswith("-"):
        found = ["--help", *["--json"] * command.has_json, *["--"] * (before[0] == "run")]
    else:
        has_operand = any("=" not in word and not word.startswith("-") for word in before[1:])
        # Where a file is expected, the shell offers those.
        wants_file = "FILE" in command.operands and (has_operand or not command.choices) and not last
        found = [] if wants_file else [*(() if has_operand else command.choices), *(f"{n}=" for n in command.variables)]
    return [word for word in found if word.startswith(last)]


def complete(call: Call) -> int:
    for word in candidates(call.operands):
        call.console.data(word)
    return 0


def completion(call: Call) -> int:
    if not call.operands or call.operands[0] not in SHELLS:
        raise KilnError(f"name your shell: kernelkiln completion {' | '.join(SHELLS)}")
    call.console.data(_SCRIPTS[call.operands[0]])
    return 0
