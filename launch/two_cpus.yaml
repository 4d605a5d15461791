# Two processes on the CPU. MULTI_GPU is deliberate: without MPI, MULTI_CPU starts a single process and says nothing.
# The trainer needs use_cpu, which `tuning-data train` sets where there is no GPU; elsewhere add training.use_cpu=true.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
main_process_port: 0
mixed_precision: "no"
