# Describes programs to the command guard. Each key lists one or more program names, and has these fields:
#
#   valued         The options that take a value.
#   wraps          Present if the program runs another command, which follows the program's own options:
#     after            a pattern for the subcommand that must come first, such as `run`
#     operands         how many operands come before the command, such as the host of `ssh`
#     operand_options  options that replace one of those operands
#     unless           options with which no command is run
#     as_script        the words are joined and run by a shell
#     is_remote        the command runs on another machine or in a container
#     adds_names       any number of arguments is added to the command, as by `xargs`
#     opens_shell      with no command, a shell reads the program's input
#     interpreter      the program that runs the command if that is the name of a script
#     keys             the words are keystrokes for any program, and those that match this pattern end a line
#   language       The language that the program interprets, from its input or from an option in `code`.
#   code           The options whose value is code. For `sql`, their value is a file name.
#   only_checks    Options with which the code is checked but not run.
#   writes         Which operands the program writes to: all `operands`, the `first`, the `last`, or `of` for the one
#                  after `of=`. `moves` is like `last`, and also removes the others.
#   writes_with    If set, `writes` applies only with one of these options.
#   writes_unless  Options with which nothing is written.
#   writes_to      Options whose value is a path that is written to.
#   keeps_content  Writing leaves a file's content unchanged, as for `chmod`.
#   downloads      The output comes from the network.
#   lists          If this pattern is found in the arguments, the program prints any number of files or processes.
#   finds_one      If this pattern is found, it prints the id of the process that listens on one port.
#   decodes        If this pattern is found, it prints text that cannot be read from the command line.
programs:
  sudo doas: {valued: -u -g -h -p -C -D -R -T -U -r -t --user --group --host --prompt --chdir, wraps: {opens_shell: true}}
  env: {valued: -u -C -S --unset --chdir --split-string, wraps: {}, language: shell, code: -S --split-string}
  timeout: {valued: -s -k --signal --kill-after, wraps: {operands: 1}}
  nice ionice stdbuf: {valued: -n -c -i -o -e --adjustment --class --classdata, wraps: {}}
  nohup setsid builtin busybox toybox coproc unbuffer caffeinate eatmydata chronic valgrind shx torsocks: {wraps: {}}
  fakeroot pkexec firejail run0: {valued: -l -s -i -b -u --lib --faked --user, wraps: {opens_shell: true}}
  unshare:
    valued: -R -w -S -G --root --wd --setuid --setgid --map-user --map-group --propagation --setgroups
    wraps: {opens_shell: true}
  nsenter: {valued: -t -S -G --target --setuid --setgid, wraps: {opens_shell: true}}
  systemd-run systemd-inhibit:
    valued: >-
      -u -p -E -M -H --unit --property --setenv --machine --host --uid --gid --nice --slice --description
      --working-directory --service-type --on-active --on-boot --on-calendar --what --who --why --mode
    wraps: {}
  setpriv prlimit: {valued: --reuid --regid --groups --inh-caps --bounding-set, wraps: {}}
  sshpass proxychains xvfb-run: {valued: -p -f -n -s --server-args, wraps: {}}
  ssh-agent dbus-launch dbus-run-session: {valued: -a -t -E, wraps: {}}
  gosu su-exec setarch: {wraps: {operands: 1}}
  at batch: {valued: -f -q -t, wraps: {operands: 99, opens_shell: true}}
  time exec: {valued: -f -o -a --format --output, wraps: {}}
  command: {wraps: {unless: -v -V}}
  chroot taskset chrt: {valued: --userspec --groups, wraps: {operands: 1, opens_shell: true}}
  screen: {valued: -S -t -c, wraps: {opens_shell: true}}
  tmux:
    valued: -s -S -t -n -c -L -x -y -F
    wraps: {operands: 1, keys: 'Enter|ENTER|Escape|[CM]-.', opens_shell: true}
  flock: {valued: -w -E -c --timeout --command, wraps: {operands: 1}, language: shell, code: -c --command}
  strace ltrace: {valued: -e -o -p -s -u -E, wraps: {}}
  xargs parallel:
    valued: -a -d -E -I -L -n -P -s -j --arg-file --delimiter --max-args --max-procs --jobs
    wraps: {adds_names: true}
  watch: {valued: -n --interval, wraps: {as_script: true}}
  eval: {wraps: {as_script: true}}
  uv poetry pipenv pdm conda mamba micromamba pipx hatch pixi:
    valued: >-
      -n -p -e -C --with --python --project --name --prefix --directory --env-file --extra --group --package --spec
      --with-requirements --with-editable --environment
    wraps: {after: '(tool )?run ', interpreter: python}
  npx bunx pnpx uvx: {valued: -p -c -w --package --call --workspace --from --with --python, wraps: {}}
  npm pnpm yarn bundle rbenv pyenv asdf:
    valued: -C -F -w --package --prefix --dir --filter --workspace --cwd
    wraps: {after: '(exec|dlx|x) '}
  aws-vault direnv: {valued: -d --duration --region --backend --prompt, wraps: {after: 'exec ', operands: 1}}
  op doppler infisical dotenvx: {valued: -p -c -f --project --config --env --env-file, wraps: {after: 'run '}}
  ssh:
    valued: -b -c -D -E -e -F -I -i -J -L -l -m -O -o -p -R -S -W
    wraps: {operands: 1, as_script: true, is_remote: true, opens_shell: true}
  docker podman nerdctl docker-compose podman-compose kubectl:
    valued: >-
      -e -u -w -n -c -H -f -p -v -l -m -h --env --user --workdir --namespace --container --context --host --file
      --project-name --project-directory --profile --env-file --index --name --volume --mount --publish --network
      --net --entrypoint --platform --label --memory --cpus --gpus --restart --hostname --add-host --cap-add --device
      --kubeconfig --image --pull --shm-size --tmpfs --ulimit --security-opt
    wraps: {after: '(compose |container )?(exec|run) ', operands: 1, is_remote: true}
  git:
    valued: -C -c -m --git-dir --work-tree --namespace --message
    wraps: {after: 'submodule foreach ', as_script: true}
    lists: '\b(ls-files|grep)\b|--name-only'

  sh bash dash zsh ksh ash fish csh tcsh:
    {valued: -o -O --rcfile --init-file, language: shell, code: -c, only_checks: -n}
  source .: {language: shell}
  su runuser script:
    valued: -c -s -u -g -G --command --shell --user --group
    wraps: {operands: 1, operand_options: -u --user}
    language: shell
    code: -c --command
  python pypy ipython: {valued: -c -m -W -X, language: python, code: -c}
  node nodejs: {valued: -e -p -r --eval --print --require, language: javascript, code: -e -p --eval --print}
  deno bun:
    valued: -e -p -c --eval --print --config
    wraps: {after: 'run (?=- |\S*[./])', interpreter: node}
    language: javascript
    code: eval -e -p --eval --print
  lua luajit Rscript julia tclsh osascript: {valued: -e -l, language: other, code: -e}
  pwsh powershell: {valued: -c -Command -command -ExecutionPolicy, language: other, code: -c -Command -command}
  perl ruby: {valued: -e -E -I -M -r, language: perl, code: -e -E, writes: operands, writes_with: -i}
  php: {valued: -r -d, language: perl, code: -r}
  psql: {valued: -f --file, language: sql, code: -f --file}
  awk gawk mawk: {valued: -F -v -f -i, language: awk, writes: operands, writes_with: -i}

  touch mkdir rmdir chmod chown chgrp chattr setfacl: {writes: operands, keeps_content: true}
  tee sponge rm unlink shred vi vim nano ed ex emacs sudoedit: {writes: operands}
  mv: {valued: -t -S --target-directory, writes: moves, writes_to: -t --target-directory}
  patch:
    valued: -i -o -d -p -r --input --output --directory
    writes: first
    writes_to: -o -d --output --directory
    writes_unless: --dry-run
  gpg: {valued: -o -r -u --output, writes_to: -o --output}
  openssl: {valued: -out -keyout, writes_to: -out -keyout}
  truncate: {valued: -s -r --size, writes: operands}
  cp install ln: {valued: -t -m -o -g -S --target-directory, writes: last, writes_to: -t --target-directory}
  rsync scp: {valued: -e -i -P --exclude --include, writes: last}
  sed: {valued: -e -f --expression --file, code: -e --expression, writes: operands, writes_with: -i --in-place}
  dd: {writes: of}
  sort: {valued: -o -k -t --output, writes_to: -o --output}
  tar: {valued: -C -f --directory --file}
  unzip: {valued: -d, writes_to: -d}
  ssh-keygen: {valued: -f -t -N -C -b, writes_to: -f, writes_unless: -l -y -e -F -B -L -Y}
  curl:
    valued: -o -H -d -X -u -A -F -T --output --header --data --data-raw --data-binary --data-urlencode --json --form
    writes_to: -o --output
    downloads: true
  wget fetch aria2c:
    {valued: -O -P --output-document --directory-prefix, writes_to: -O -P --output-document, downloads: true}
  nc ncat http: {downloads: true}

  ls fd fdfind locate ps pgrep pidof: {lists: '^'}
  grep egrep rg: {lists: '(^| )(-[a-zA-Z]{0,9}[lL]|--files)'}
  lsof: {finds_one: '^(-[tnP]{1,3} )?-[tnP]{0,3}i ?(?i:tcp)?:\d++( -t| -s ?(?i:tcp:listen)){0,2}$'}
  base64 base32 basenc: {decodes: '(^| )(-[dD]|--decode)'}
  xxd: {decodes: '(^| )-p?r'}
  redis-cli valkey-cli: {valued: -h -p -a -n -u -s --user --pass}
  systemctl: {valued: -t -p -s -H -M --type --signal}
  hermes: {valued: -p --profile}

# Shell hooks. With arguments that match its pattern, a program prints shell code that only sets up its own variables,
# functions or completions, so evaluating that output is allowed.
hooks:
  pyenv rbenv nodenv goenv jenv plenv phpenv luaenv swiftenv exenv scalaenv: '(virtualenv-)?init( [\w-]+)*'
  conda mamba micromamba: 'shell(\.\w+| (hook|(de)?activate))( \S+)*'
  direnv: '(export|hook|dotenv) \w+( \S+)?'
  mise rtx: '(activate|env|hook-env|completion)( \S+)*'
  opam: '(config )?env( \S+)*'
  fnm minikube crc docker-machine: '((-p|--profile) \S+ )?((docker-|podman-|oc-)?env|completions?)( \S+)*'
  brew devbox: '(global )?shellenv( \S+)*'
  pixi: '(shell-hook|completion)( \S+)*'
  poetry: 'env activate|completions \w+'
  pdm: 'venv activate( \S+)?|completion \w+'
  ssh-agent: '(-[sckD]|-[taE] \S++| )*+'
  gpg-agent: '--daemon( -\S+)*'
  keychain dbus-launch: '(-\S+ )*--(eval|sh-syntax|auto-syntax)( -\S+| id_\w+)*'
  starship zoxide atuin mcfly oh-my-posh frum: 'init( \S+)*'
  pipenv: '--completion'
  fzf: '--(ba|z)sh'
  dircolors lesspipe lesspipe.sh resize register-python-argcomplete path_helper: '.*'
  luarocks: 'path( \S+)*'
  perl: '(-I ?\S+ )?-Mlocal::lib(=\S+)?'
  go: 'env'
  nix: 'print-dev-env( [.-]\S*)*'
  flox proto vfox: 'activate( -\S+| bash| zsh)*'
  hermit: 'env( --?(r|raw|activate))?'
  spack: '(load|unload|env (de)?activate) (\S+ )*--sh( \S+)*'
  modulecmd lmod: '(ba)?sh( \S+)+'
  aws: '(--profile \S+ )?configure export-credentials( \S+)*'
  kubectl helm kind k3d gh docker podman npm pnpm pip pip3 rustup just task deno: 'completions?( \S+)*'
  asdf: 'completion \w+|(exec )?direnv hook \w+'
  uv uvx ruff: '(--)?generate-shell-completion \w+'

# Variables that name a program by convention. An entry applies only where the variable is a command's name and the
# script has not set it.
variables:
  {CC: cc, CXX: c++, FC: gfortran, AR: ar, LD: ld, MAKE: make, CMAKE: cmake, CARGO: cargo, GO: go, JAVA: java, NODE: node,
   NPM: npm, PYTHON: python, PYTHON3: python, PYTHON_BIN: python, PIP: pip, PYTEST: pytest, SHELL: sh, BASH: bash,
   EDITOR: vi, VISUAL: vi, PAGER: less, BROWSER: xdg-open, SUDO: sudo}

# Patterns for inline code, such as that of `node -e`:
#
#   acts     Code that starts a process or deletes a directory tree. For Python, it must match a whole qualified name.
#   data     Strings and the like, which are removed before `acts` is searched for.
#   writes   Code that writes a file. The group `path` is the file.
#   runs     A call whose command consists of constants, in the group `words`. That command is checked instead of the call.
#   imports  An import that those calls need. Like them, it does not count as a match of `acts`.
#   hides    Code that could change what those commands do. If it is found, the calls and imports count after all.
languages:
  python:
    acts: >-
      (?x) subprocess\.(run|call|check_\w+|Popen|get\w*output) | pty\.(spawn|fork) | pexpect\.\w+ | shutil\.rmtree
      | (os|posix)\.(system|popen|exec\w+|spawn\w+|posix_spawnp?|fork\w*|removedirs|killpg)
      | [\w.]+\.(create_)?subprocess_(shell|exec)
  javascript:
    acts: 'child_process|\bBun\.spawn|\bDeno\.(run|Command)\b|\brimraf\b|\b(rm|rmdir|remove)(Sync)?\s*\([^)]{0,200}recursive'
    writes: '\b((write|append)(Text)?File(Sync)?|createWriteStream|Bun\.write)\s*\(\s*["''`](?P<path>[^"''`]+)'
    runs: >-
      (?x) (?<![\w$])(?<!/\.)(?:(?:exec|spawn|execFile)Sync|exec|execFile)\(\s*+
      (?P<words> (?P<quote>["'`])(?:(?!(?P=quote))[^\\\n$\ue000-\ue003]){1,999}+(?P=quote)
      (?:\s*+,\s*+\[(?:\s*+(?:"[^"\\\n\ue000-\ue003]{0,999}+"|'[^'\\\n\ue000-\ue003]{0,999}+')\s*+,?){1,99}+\s*+\])? )
      (?:\s*+,\s*+\{(?:\s*+(?:encoding|stdio|timeout|maxBuffer)\s*+:\s*+["']?[\w-]++["']?\s*+,?){0,9}+\s*+\})?
      \s*+(?:\)|,\s*+(?=function\b|(?:\([\w,\ ]{0,99}+\)|\w++)\s*+=>))
    imports: >-
      (?x) (?:\{(?:\s*+(?:(?:exec|spawn|execFile)Sync|execFile|exec)\s*+,?){1,5}\s*+\}\s*+(?:=\s*+require\(|from)\s*+)?["'](?:node:)?child_process["']
    hides: '\b(exec|spawn|fork|chdir|stdin|eval|Function|fetch|https?\b|Object\.values|Reflect)|[\w)]\[\s*+[^\d\s]|\b(write|append|copy|rename)\w{0,9}File|\.\.\.'
  perl:
    acts: '(?<![$@%])\b(system|exec|shell_exec|passthru|popen|proc_open|spawn|fork|rmtree|remove_tree|rm_rf?|qx)\b|`|%x[({\[]'
    # Substitutions, patterns and strings, unless they hold code.
    data: >-
      (?x) (?<![\w$@%])(?:s|tr|y)([/|\#!])(?:(?:\\.|(?!\1).){0,200}+\1){2}(?![a-z]{0,9}e)
      | (?:^|[~(!]|\b(?:if|unless|while|and|or|m))\ ?/(?:\\.|[^/\n]){0,200}+/
      | '(?:\\.|[^'\n]){0,200}+' | "(?:\\.|(?![\#@]\{)[^"\n]){0,200}+"
    writes: >-
      (?x) (?: \bopen\b[^;"']{0,40}["']>>?\ ?(?:["'],\ ?["'])? | \b(?:File\.write|file_put_contents)[(\ ]["'] )
      (?P<path>[^"']+)
    runs: >-
      (?x) (?: (?<![\w$@%])(?P<call>system|shell_exec|passthru)\(\s*+ | (?:\bputs|\bprint|\ =)\ (?=`) )
      (?P<words> `[^`\\\n$@\#\ue000-\ue003]{1,999}+` | (?:(?:"[^"\\\n$@\#\ue000-\ue003]{0,999}+"|'[^'\\\n\ue000-\ue003]{0,999}+')\s*+(?:,\s*+|(?=\)))){1,99}+ )
      (?(call)\))
    hides: '\b(chdir|eval|open|file_get_contents|LWP|HTTP)\b'
  awk:
    acts: '\bsystem\s*\(|\|\s*"(ba)?sh"'
    writes: '>\s*"(?P<path>[^"]+)"'
    runs: '\bsystem\(\s*+(?P<words>"[^"\\\n\ue000-\ue003]{1,999}+")\s*+\)'
  other:
    acts: '(?i)\b(os\.execute|io\.popen|system2?\s*\(|do shell script|Start-Process|Remove-Item\b[^;|]{0,200}-r)'
