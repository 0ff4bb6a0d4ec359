// RUN: mlgraph opt %s -p 'mlg-advance{target=gpu to=buffered},mlg-lower-to-gpu' | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  // A warp takes each row, in 16-byte loads, and its threads add up their parts by shuffles.
  // CHECK:      schedule = "rows", grid = [250, 1, 1], threads = [128, 1, 1]
  // CHECK:        mlg_gpu.load_vector(%{{\w+}})[{{.*}} + 4 * [[LANE:%\w+]]] : f32, f32, f32, f32
  // CHECK-NOT:    mlg_gpu.barrier
  // CHECK:        mlg_gpu.shuffle(%{{\w+}}) {distance = 1}
  // CHECK:        [[OTHER:%\w+]] = mlg_gpu.shuffle([[OWN:%\w+]]) {distance = 16}
  // CHECK-NEXT:   [[TOTAL:%\w+]] = mlg_kernel.apply([[OWN]], [[OTHER]]) {fn = "add"}
  // CHECK-NEXT:   mlg_kernel.within{{\[}}[[LANE]]] {size = 1}
  // CHECK:          mlg_kernel.store([[TOTAL]],
  mlg_tensor.func {symbol = "main"} do (%x: f32[1000, 128]) {
    %y = mlg_tensor.reduce(%x) {kind = "sum", axes = [1]} : f32[1000]
    mlg_tensor.yield(%y)
  }
}
