# One MIG instance of a given profile, for a program on the host.
job "exec-mig-profile" {
  type = "batch"

  group "gpu" {
    task "show" {
      driver = "exec"

      config {
        command = "/bin/sh"
        args    = ["-c", "echo $NOMAD_GPU_DOCKER_DEVICE; ls /dev/nvidia*"]
      }

      resources {
        device "nvidia/gpu" {
          constraint {
            attribute = "${device.attr.mig_profile}"
            value     = "3g.20gb"
          }
        }
      }
    }
  }
}
