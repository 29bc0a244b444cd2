# Installs or upgrades nomad-gpu on the group gpu_nodes. Run it from a folder that has dist/,
# gpu.hcl and, under ACLs, nomad-gpu.token, or name that folder with `-e files=FOLDER`.
#
# To replace HashiCorp's plugin, move its block into gpu.hcl, and add `-e label=nomad-device-nvidia`.
- hosts: gpu_nodes
  become: true
  serial: 1
  any_errors_fatal: true
  force_handlers: true
  vars:
    version: 0.3.0
    label: nomad-gpu    # that of the block in gpu.hcl
    files: "{{ lookup('env', 'PWD') }}"
    note: /run/nomad-gpu-restart-nomad
    kind: "{{ 'deb' if ansible_facts.os_family == 'Debian' else 'rpm' }}"
    file: "nomad-gpu-{{ version }}-linux-{{ ansible_facts.architecture }}.{{ kind }}"
  tasks:
    - name: Copy the package
      copy: { src: "{{ files }}/dist/{{ file }}", dest: /var/cache/, mode: "0644" }

    - name: Install the deb
      apt: { deb: "/var/cache/{{ file }}" }
      when: kind == "deb"

    - name: Install the rpm
      dnf: { name: "/var/cache/{{ file }}", disable_gpg_check: true }
      when: kind == "rpm"

    - name: Write the launcher
      command: nomad-gpu install --name {{ label }} --force --json
      register: launcher
      changed_when: (launcher.stdout | from_json).changed
      notify: Note that Nomad needs a restart

    - name: Copy the token
      copy: { src: "{{ files }}/nomad-gpu.token", dest: /etc/nomad.d/, mode: "0600" }
      when: (files ~ "/nomad-gpu.token") is file
      diff: false    # or --diff would print it

    - name: Copy the plugin's config
      copy:
        src: "{{ files }}/gpu.hcl"
        dest: /etc/nomad.d/
        mode: "0644"
        validate: nomad-gpu --config %s config check
      notify: Note that Nomad needs a restart

    - meta: flush_handlers

    - name: Check the whole config, which must not load a second GPU plugin
      command: nomad-gpu config check
      register: check
      failed_when: check.rc != 0 or check.stderr | length > 0    # a warning counts too
      changed_when: false

    - name: Look for that note, which a run that failed may also have left
      stat: { path: "{{ note }}" }
      register: restart

    - name: Restart Nomad
      service: { name: nomad, state: restarted }
      when: restart.stat.exists

    - name: Remove the note
      file: { path: "{{ note }}", state: absent }
      changed_when: false

    - name: Wait until Nomad is up and the node is well
      command: nomad-gpu doctor
      register: doctor
      until: doctor.rc == 0
      retries: 24    # 5 s apart
      changed_when: false

  handlers:
    - name: Note that Nomad needs a restart
      file: { path: "{{ note }}", state: touch, mode: "0644" }
