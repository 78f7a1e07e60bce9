# The built-in command rules. A rule matches a command if all of its conditions hold. Each is a regular expression:
#
#   programs   Matches the whole program name, without its folder. ">" is any write to a file, with the path as operand.
#   flags      A list. Each pattern matches one of the command's options, where -rf counts as -r and -f.
#   unless     Matches none of the command's options.
#   operands   Is found in the operands, joined by spaces.
#   arguments  Is found in all the arguments, joined by spaces.
#   path       Is found in one operand, normalised as a path. The home folder is always /home/user.
#              For dd, it is searched for in the paths after `if=` and `of=`.
#   statement  Is found in one SQL statement in the arguments or the standard input.
#
# `decision` defaults to `ask`. A rule without `programs` is reported by the analysis itself.
#
# Patterns can match the markers in `command.py`: \ue002 stands for the names that xargs, find or pgrep would supply, and
# \ue003 for the process id of the gateway, a worker or the guest.
#
# ">" has two options. --keeps-content means that only a file's mode, owner or times change. --project-env means that a
# project's env file is appended to, edited in place, or created only if it is missing.
#
# A name in braces in a rule is replaced by one of the patterns above the `---`, or by one from `policy/paths.py`.
vital: '(s?bin|boot|dev|etc|lib\w*|opt|proc|root|run|srv|sys|var(/lib)?|System|usr(/(s?bin|lib\w*|local|share|include))?|(home|Users)(/[^/]+)?)'
# A folder in /dev is assumed to be an LVM volume group unless it is known to be something else.
device: '^/dev/([shv]d[a-z]|xvd[a-z]|(nvme|mmcblk|md|dm-|loop|nbd|rbd|drbd|zd|bcache|pmem)\d|r?disk|root$|(?!(fd|shm|pts|tcp|udp|mqueue|hugepages|bus|usb|input|snd|dri|net|serial|cpu|null|std\w+|tty\w*|[shv]d\w+)/)[\w.+-]+/)'
open_mode: '([0-7]{2,4}[2367]|(\S{0,40},)?[ug]{0,3}[oa][ugoa]{0,3}[-+=rwxXst]{0,12}[+=][rxXst]{0,6}w\S{0,40})'
odd_letter: '(xn--|[\u0131\u0250-\u02af\u0370-\u058f\u2100-\u218f\uff00-\uffef\U0001d400-\U0001d7ff])'
dotted: '(?=[^/\s@:.]{1,63}\.\w)[^/\s@:]{0,253}'
---
delete_system:
  decision: block
  reason: &wipes It deletes the root, a system directory or the home folder.
  programs: rm
  flags: [&recursive '-[rR]|--r(e(c\w*)?)?']
  path: '^(/{vital})?(/|/\.?\*+\ue002?(/\*+)*)?$'
delete_system_by_find: {decision: block, reason: *wipes, programs: rm|unlink|shred, path: '^(/{vital})?/\*\*\ue002$'}
delete_system_by_sync:
  {decision: block, reason: *wipes, programs: rsync, flags: ['--del(ete.*)?'], operands: '/ /$', unless: -n|--dry-run}
make_filesystem:
  decision: block
  reason: It makes a filesystem.
  programs: 'mkfs(\.\w+)?|mke2fs|mkswap|mkdosfs|mkntfs|newfs\w*'
  operands: '.'
write_device:
  decision: block
  reason: &device It writes to a block device.
  programs: '>|blkdiscard'
  path: '{device}'
  unless: --keeps-content
wipe_device:
  decision: block
  reason: *device
  programs: wipefs
  path: '{device}'
  flags: [-a|--all|-o|--offset]
  unless: -n|--no-act
fork_bomb: {decision: block, reason: It is a fork bomb.}
kill_everything:
  decision: block
  reason: It kills every process.
  programs: kill
  arguments: '^(?!-l |-0 )\S+( \S+){0,3} -1( |$)|^-1$'
kill_everything_by_name: {decision: block, reason: It kills every process., programs: killall5}
kill_everything_by_pattern:
  decision: block
  reason: It kills every process.
  programs: pkill|killall
  arguments: '^(-([1-9]\d?|[A-Z]{3,9}\d?|[efir]+|-full|-regexp|-signal[ =]\w+|-) ){0,4}((?<= )|\^|\$|\^?\.[*+]?\$?)$'
shutdown:
  decision: block
  reason: &shutdown It shuts the machine down or restarts it.
  programs: shutdown|reboot|halt|poweroff
  unless: -c|-k|--help|--show
shutdown_by_manager:
  decision: block
  reason: *shutdown
  programs: systemctl|loginctl|init|telinit
  operands: '^(poweroff|reboot|halt|kexec|soft-reboot|0|6)$'
shutdown_by_unit:
  decision: block
  reason: *shutdown
  programs: systemctl
  operands: '^(start|restart|isolate) (.* )?(systemd-)?(poweroff|(soft-)?reboot|halt|kexec|shutdown|ctrl-alt-del|runlevel[06])(\.target|\.service)?( |$)'
shutdown_by_kernel: {decision: block, reason: *shutdown, programs: '>', path: '^/proc/sysrq-trigger$'}

unparsed: {reason: It cannot be parsed.}
unresolved: {reason: The name of a command in it is not known until it runs.}
too_deep:
  decision: block
  reason: It is too long, or nested too deeply, to be judged. Send it in smaller parts, and write files with write_file.
downloaded_code: {reason: It runs downloaded code.}
inline_code: {reason: Code in it spawns processes or deletes a tree by itself.}

move_system: {reason: It moves a system directory or the home folder., programs: mv, arguments: '^(-\S+ ){0,5}/(\*|s?bin|boot|etc|lib\w*|root|usr|var|home(/[^/ ]+)?)/? '}
recursive_delete: {reason: &recursively It deletes recursively., programs: rm, flags: [*recursive]}
delete_many: {reason: &many It deletes many files., programs: rm|unlink|shred, path: '\ue002|(^|/)(\.?\*{1,2}(\.\*)?$|!\()'}
delete_found: {reason: *many, programs: fd|fdfind, arguments: '(^| )(-[xX]|--exec(-batch)?) (\S*/)?rm\b'}
delete_by_git: {reason: *recursively, programs: git, operands: '^rm ', flags: [-r], unless: --cached|-n|--dry-run}
delete_by_package: {reason: *recursively, programs: rimraf|del-cli, operands: '.'}
delete_by_sync: {reason: *many, programs: rsync, flags: ['--del(ete.*)?'], unless: -n|--dry-run}
world_writable: {reason: &open It lets anyone write to a file., programs: chmod, operands: '^{open_mode} '}
world_writable_at_birth:
  reason: *open
  programs: install|mkdir|mkfifo|mknod
  arguments: '(^| )(-[a-zA-Z]{0,5}m|--mode)[ =]?{open_mode}( |$)'
world_writable_by_list: {reason: *open, programs: setfacl, arguments: '(^|[ ,:])o(ther)?::?[r-]?w'}
open_device: {reason: It changes who may use a block device., programs: chmod|chown|chgrp|setfacl, path: '{device}'}
recursive_owner: {reason: It changes owners recursively., programs: chown|chgrp, flags: ['-R|--rec\w*']}
raw_copy:
  reason: It makes a raw copy.
  programs: dd
  # Matches a path that is or may be a device, a process's memory, the system's programs and data, or many files.
  path: >-
    (?x) ^(/|(\.\./)++)dev/(?!(null|zero|u?random|std(in|out|err))$|shm/|fd/) | ^/proc/(kcore|.*/mem)$
    | ^/[\ue000-\ue003][^/]*+$ | ^/[^/*?]*+[*?] | ^(/usr(/local)?)?/(s?bin|lib\w*)/ | ^/var/lib/ | \ue002 | /\*$
fill_disk:
  reason: It writes until the disk is full.
  programs: dd
  operands: '^(?!.*\bcount=)(?=.*\bif=/dev/(zero|u?random)\b).*\bof=(?!/dev/)'
partition:
  reason: It changes a disk's partitions.
  programs: '[sc]?fdisk|s?gdisk|parted'
  path: ^/dev/
  unless: -l|--list|-p
sql:
  reason: It drops or empties part of a database.
  programs: psql|pgcli|mysql|mycli|mariadb|sqlite3?|duckdb|sqlcmd|sqlplus|clickhouse(-client)?|cockroach|cqlsh
  statement: >-
    (?isx) (\b|^-\w)(drop\s+(?!(not\s+null|default|identity|expression)\b)\w | truncate\s+(?!on\b)[`\w])
    | ^(?!.*\bwhere\b).*(\b|^-\w)delete\s+from\b
drop_database: {reason: &drops It drops a database., programs: dropdb, operands: '.'}
drop_database_by_admin: {reason: *drops, programs: mysqladmin|mariadb-admin, operands: '(^| )drop '}
drop_documents: {reason: *drops, programs: mongo|mongosh, statement: '\.(drop(Database)?\(|(deleteMany|remove)\(\s*\{\s*\})'}
drop_keys: {reason: *drops, programs: (redis|valkey)-cli, operands: '(?i)(^| )flush(all|db)\b'}
drop_crontab: {reason: It deletes a user's scheduled jobs., programs: crontab, flags: [-r]}
write_crontab: {reason: It replaces a user's scheduled jobs., programs: crontab, unless: '-[lrTV]|--help'}

write_system:
  reason: &configures It writes to the system's configuration.
  programs: '>'
  path: '(?x) {system}'
write_system_by_tool:
  reason: *configures
  programs: visudo|vipw|vigr|passwd|chpasswd|(user|group)(add|mod|del)|(add|del)(user|group)
  unless: --check|--status|-h|--help
write_kernel_setting: {reason: *configures, programs: sysctl, arguments: '=|(^| )(-p|--system)'}
write_credentials:
  reason: &credentials It writes to SSH keys, credentials or a shell's start-up file.
  programs: '>'
  path: '(?x) {credentials} | {start_up}'
  unless: --project-env
write_default_key: {reason: *credentials, programs: ssh-keygen|ssh-copy-id, unless: '-[flyeFBLYn]|--help'}
write_cloud_credentials: {reason: *credentials, programs: aws, operands: '^configure (set|import)\b'}

stop_service:
  reason: &service It stops a service.
  programs: systemctl|launchctl|supervisorctl
  operands: '^(stop|restart|try-restart|kill|disable|mask|isolate|unload|bootout)\b'
stop_service_by_script: {reason: *service, programs: service|rc-service|invoke-rc\.d, operands: '^\S+ (stop|restart)\b'}
stop_service_by_manager: {reason: *service, programs: pm2|brew|snap, operands: '^(services )?(stop|restart|kill|delete)\b'}
stop_service_by_its_tool:
  reason: *service
  programs: nginx|apache2?ctl|httpd|caddy|pg_ctl(cluster)?|rabbitmqctl|mysqladmin|mariadb-admin
  operands: '(^| )((graceful-)?stop|quit|restart|shutdown)( |$)'
stop_store: {reason: *service, programs: (redis|valkey)-cli, operands: '(?i)^shutdown\b'}
stop_container:
  reason: *service
  programs: &containers (docker|podman)(-compose)?|nerdctl
  operands: '^((container|compose) )?(stop|kill|restart|down)\b'
remove_container: {reason: *service, programs: *containers, operands: '^((container|compose) )?rm\b', flags: [-f|--force]}
remove_volume: {reason: &volume It deletes a container's stored data., programs: *containers, operands: '^volume (rm|remove|prune)\b'}
prune_volumes: {reason: *volume, programs: *containers, operands: '^system prune\b', arguments: ' --volumes'}
kill_by_name: {reason: &kills It kills processes by the handful., programs: pkill|killall, unless: '-0|-l|--help'}
kill_found: {reason: *kills, programs: kill, operands: '\ue002', unless: '-0'}
kill_ours: {reason: It kills the gateway or a worker., programs: kill, operands: '\ue003', unless: '-0'}
stop_gateway: {reason: It stops the gateway., programs: hermes, operands: '^(gateway (stop|restart)|update)\b'}
start_gateway: {reason: It starts a gateway outside its service manager., programs: hermes, operands: '^gateway( run)?$', unless: -h|--help}
start_gateway_as_module:
  reason: It starts a gateway outside its service manager.
  programs: 'python[\d.]*'
  arguments: '-m ?(hermes_cli(\.main)? (\S+ ){0,8}gateway( run)?|gateway\.run)( -|$)'
stop_workers: {reason: It stops workers., programs: celery, operands: '(^| )control shutdown\b'}

git_reset: {reason: &discards It discards work., programs: git, operands: '^reset\b', flags: ['--ha(rd?)?']}
git_clean: {reason: *discards, programs: git, operands: '^clean\b', flags: [&force -f|--force], unless: -n|--dry-run}
git_checkout_files: {reason: *discards, programs: git, operands: '^checkout\b', arguments: ' -- \S| \.$'}
git_checkout_paths:
  reason: *discards
  programs: git
  # A second operand is always a path. A single operand is assumed to be a branch unless it looks like a path.
  operands: '^checkout (\S+ \S|[./]|(?!(origin|upstream|dependabot|renovate)/)\S*(/|\*|[a-z_]\.[a-z]{1,5})$)'
  unless: -[bBtp]|--orphan|--track|--patch|--ours|--theirs
git_checkout_by_force: {reason: *discards, programs: git, operands: '^(checkout|switch)\b', flags: [-f|--force|--discard-changes]}
git_restore: {reason: *discards, programs: git, operands: '^restore ', unless: -S|--staged}
git_restore_both: {reason: *discards, programs: git, operands: '^restore ', flags: [-W|--worktree]}
git_branch: {reason: *discards, programs: git, operands: '^branch\b', flags: [-D]}
git_branch_by_force: {reason: *discards, programs: git, operands: '^branch\b', flags: [-d|--delete, *force]}
git_stash: {reason: *discards, programs: git, operands: '^stash (drop|clear)\b'}
git_worktree: {reason: *discards, programs: git, operands: '^(worktree remove|submodule deinit)\b', flags: [*force]}
git_history: {reason: *discards, programs: git, operands: '^(reflog (expire|delete)|filter-(branch|repo))\b'}
git_push: {reason: &rewrites It overwrites or deletes a remote branch., programs: git, operands: '^push\b', flags: ['-[fd]|--force.*|--mirror|--delete'], unless: -n|--dry-run}
git_push_by_refspec: {reason: *rewrites, programs: git, operands: '^push .* [+:]\S'}

look_alike_host:
  reason: &alike A host's name in it has letters that look like others.
  programs: 'curl|wget|fetch|aria2c|http|ssh|scp|rsync|pip[\d.]*|pipx|uv|npm|npx|yarn|pnpm|cargo|go|brew|docker|open|xdg-open'
  arguments: &odd_url '(://[^/\s]{0,253}|@{dotted}){odd_letter}'
look_alike_remote:
  reason: *alike
  programs: git
  operands: '^(clone|fetch|pull|push|remote|ls-remote|submodule|subtree|archive|config (remote|url)\S*) '
  arguments: *odd_url
look_alike_bare_host: {reason: *alike, programs: curl|wget|aria2c|http|nc|ncat|go, operands: '(^| ){dotted}{odd_letter}'}
look_alike_login: {reason: *alike, programs: ssh|sftp, operands: '^{dotted}{odd_letter}'}
