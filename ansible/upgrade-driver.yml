# Upgrades the NVIDIA driver on the group gpu_nodes, whose hosts must be named as in Nomad.
# The nodes need remote_control, and this machine needs NOMAD_ADDR and an operator's token.
#
#   ansible-playbook -i INVENTORY upgrade-driver.yml -e 'install_driver="apt-get -y install PACKAGE"'
#
# The play fails if work cannot be moved. To have it stopped instead, add `-e deadline=1h`.
- hosts: gpu_nodes
  serial: 1
  any_errors_fatal: true
  tasks:
    - name: Check for the command that installs the driver
      assert: { that: install_driver is defined, quiet: true }

    - name: Move the work off the GPUs
      delegate_to: localhost
      command: >
        nomad-gpu drain all --node {{ inventory_hostname }}
        --reason "driver upgrade" {{ ('--deadline ' ~ deadline) if deadline is defined else '' }}
        --yes --json
      register: drain
      changed_when: (drain.stdout | from_json).changed

    - name: Replace the driver
      become: true
      shell: |
        set -e
        active=""
        for unit in nvidia-persistenced nvidia-fabricmanager nvidia-dcgm; do    # add any others
          if systemctl is-active --quiet "$unit"; then active="$active $unit"; fi
        done
        [ -z "$active" ] || systemctl stop $active
        {{ install_driver }}
        modprobe -r nvidia_uvm nvidia_drm nvidia_modeset nvidia
        modprobe nvidia
        [ -z "$active" ] || systemctl start $active

    - name: Put the GPUs back in service
      delegate_to: localhost
      command: >
        nomad-gpu uncordon all --node {{ inventory_hostname }} --reason "driver upgrade" --json
      register: uncordon
      changed_when: (uncordon.stdout | from_json).changed

    - name: Wait until the servers have them back
      delegate_to: localhost
      command: nomad-gpu nodes --node {{ inventory_hostname }} --json
      register: listed
      until:
        - (listed.stdout | from_json).nodes[0].takes_work
        - not (listed.stdout | from_json).nodes[0].faulty
        - "'driver upgrade' not in listed.stdout"
      retries: 30
      changed_when: false
