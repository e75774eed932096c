# Installs an archive from `skdeploy pack --format tar` on boards that have no Python:
#
#   ansible-playbook -i boards.ini deploy.yml -e archive=skd.tar
#
# Each archive is unpacked in a folder of its own under skd_root. The link `current` moves to it
# only once `skd check` has passed there, so a board that fails keeps what it had.
- name: Install skd and its models
  hosts: all
  gather_facts: false
  serial: [1, 25%]  # A bad archive stops at the first board.
  vars:
    root: "{{ skd_root | default('/opt/skd') }}"
    archive_path: "{{ archive | expanduser | realpath }}"  # Tasks start in the playbook's folder.
  tasks:
    - name: Hash the archive
      ansible.builtin.stat:
        path: "{{ archive_path }}"
        checksum_algorithm: sha256
        follow: true
      delegate_to: localhost
      run_once: true
      register: packed
      failed_when: not packed.stat.exists

    - name: Name the release
      ansible.builtin.set_fact:
        release: "{{ packed.stat.checksum[:16] }}"
        enter: "mkdir -p {{ root | quote }} && cd {{ root | quote }}"

    - name: Check what is live
      ansible.builtin.raw: >-
        {{ enter }} && [ "$(readlink current)" = {{ release }} ] && current/usr/bin/skd check
      register: live
      changed_when: false
      failed_when: false

    - name: Update
      when: live.rc != 0
      block:
        # Ansible's `copy` needs Python on the board, and scp needs a program that it may lack.
        - name: Send the archive
          ansible.builtin.shell: "{{ ssh | map('quote') | join(' ') }} <{{ archive_path | quote }}"
          delegate_to: localhost
          vars:
            board: "{{ hostvars[inventory_hostname] }}"
            ssh: >-
              {{ ['ssh', '-oBatchMode=yes']
                 + board.ansible_ssh_common_args | default('') | split
                 + (['-p', board.ansible_port | string] if 'ansible_port' in board else [])
                 + (['-l', board.ansible_user] if 'ansible_user' in board else [])
                 + [board.ansible_host | default(inventory_hostname),
                    enter ~ ' && rm -rf incoming && mkdir incoming && tar -xof - -C incoming'] }}

        - name: Check it on the board
          ansible.builtin.raw: >-
            {{ enter }} && { incoming/usr/bin/skd check || { rm -rf incoming; exit 1; }; }

        # One rename switches, and the release that was live stays as `previous`.
        - name: Make it live
          ansible.builtin.raw: >-
            set -e; {{ enter }};
            was=$(readlink current || true); older=$(readlink previous || true);
            rm -rf {{ release }}; mv incoming {{ release }}; sync;
            ln -sfn {{ release }} next; mv -fT next current;
            if [ -n "$was" ] && [ "$was" != {{ release }} ]; then
            ln -sfn "$was" previous;
            if [ -n "$older" ] && [ "$older" != {{ release }} ]; then rm -rf "./$older"; fi;
            fi
