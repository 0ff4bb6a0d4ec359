// RUN: mlgraph opt %s -p 'mlg-advance{target=gpu to=buffered},mlg-lower-to-gpu' | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  // The next k-block is copied while this one is multiplied. The right operand is transposed as it is loaded.
  // CHECK: schedule = "product on tensor cores", grid = [4, 1, 1], threads = [128, 1, 1]
  // CHECK: mlg_gpu.copy_async
  // CHECK: mlg_gpu.commit_copies
  // CHECK: mlg_gpu.load_matrices({{.*}} {transposed = 0} : u32, u32, u32, u32
  // CHECK: mlg_gpu.load_matrices({{.*}} {transposed = 1} : u32, u32, u32, u32
  // CHECK: mlg_gpu.mma({{.*}}) {format = "bf16"} : f32, f32, f32, f32
  // CHECK: mlg_gpu.await_copies
  // CHECK: mlg_gpu.barrier
  mlg_tensor.func {symbol = "main"} do (%x: bf16[64, 128], %w: bf16[128, 64]) {
    %y = mlg_tensor.contract(%x, %w) : bf16[64, 64]
    mlg_tensor.yield(%y)
  }
}
